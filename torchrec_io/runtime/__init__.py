"""Running a plan: ranks, pass counting, threads, worker transport and devices."""
