"""Runs training and evaluation on every rank of a job."""
