"""Everything that knows another library, a server or the file system."""
