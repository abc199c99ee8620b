"""``sm-launch rehearse``: the whole life of a job on this machine, scaled down, stage by stage."""
