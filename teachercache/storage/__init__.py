"""How anything is stored: its inputs, its hashes, its lock, its publishing, and the migrations of its format."""
