"""Methods of changing what a language model says, one file each."""
