"""The log's layout and a recording's options, shared by writer and reader."""
