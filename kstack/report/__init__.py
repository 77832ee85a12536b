"""Results as people read them: the leaderboard, tables, plots and the HTML report."""
