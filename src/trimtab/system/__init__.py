"""What any command needs of the machine: atomic outputs, locks, the cache, memory and cores, and the terminal."""
