"""Submits jobs to Slurm, to Kubernetes or, through SkyPilot, to a cloud."""
