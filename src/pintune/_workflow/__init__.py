"""The workflow on folders and files: ``fix``, ``verify``, ``diff`` and the rest."""
