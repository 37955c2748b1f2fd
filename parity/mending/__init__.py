"""What `fix` can change in the files of a bundle: a remedy for each cause."""
