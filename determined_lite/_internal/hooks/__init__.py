"""Telling hooks how a run goes."""
