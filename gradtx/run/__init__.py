"""Running a program on one model's memory."""
