"""The data behind each tab of the page."""
