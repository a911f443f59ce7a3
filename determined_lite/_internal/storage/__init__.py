"""Folders and buckets behind one interface, and transfers of files to and from them."""
