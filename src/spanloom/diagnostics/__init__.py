"""What helps to judge a score: baselines, the scores of each class, and calibration."""
