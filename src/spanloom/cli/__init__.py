"""The command-line interface. No other package prints or exits."""
