"""The evidence for one output folder: in a few lines, and as report.html, one offline file."""
