"""Each workload runs its programs and its peers, and returns a table and its figures."""
