"""The table that every judging command fills, and all that follows from it: verdict, scope, exit status, JUnit."""
