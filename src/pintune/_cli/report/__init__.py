"""report.html: the evidence for one output folder, in a single offline file."""
