"""Launching, watching and stopping named clusters."""
