"""The command line. Commands only translate, and import what they need when they run."""
