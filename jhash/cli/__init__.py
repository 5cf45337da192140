"""What the launchers share: start-up, common flags and progress bars."""
