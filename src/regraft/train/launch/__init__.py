"""Settings become a LaunchPlan (pure, one module a launcher), which a session runs, supervises and resumes."""
