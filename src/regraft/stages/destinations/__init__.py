"""Places outside ROOT that a run copies files to. Shared by the stages that publish, back up and release."""
