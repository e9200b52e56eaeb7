"""Turns work into ticks: admit, plan, validate, run, commit."""
