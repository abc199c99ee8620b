"""How long a job will take and what it will cost, and the instance that follows from that."""
