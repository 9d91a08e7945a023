"""The data, the serving call and the measure of each task of ``each_task.py``."""
