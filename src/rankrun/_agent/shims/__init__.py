"""What an agent knows of other projects' private parts. docs/patches.md lists each."""
