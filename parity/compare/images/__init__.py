"""What an image encoder was fed and what it gave, and where its rows went."""
