"""What a process that shows a storage for hours needs: runs that are kept current, and views of them."""
