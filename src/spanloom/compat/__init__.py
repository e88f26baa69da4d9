"""Converts the flags and config files of other training tools into recipes."""
