"""Saves that wait on the local disks for a bucket: their files, their upload, and their recovery."""
