"""Turns the settings into a `LaunchPlan`, and runs, supervises and resumes the trainer that the plan starts."""
