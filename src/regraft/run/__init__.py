"""What a run's folder, ROOT, holds. The disk is the only state, so any flow can read it and carry on."""
