"""What a run folder, ROOT, holds. The disk is the only state: any flow can read it and carry on."""
