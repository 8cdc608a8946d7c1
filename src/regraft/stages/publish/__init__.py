"""The stage that uploads grafts."""
