"""On-demand prices in USD an hour, as published copies of AWS's list give them. ``docs/costs.md`` weighs each source.

None is derived from EC2's price or from another region's.
"""

from __future__ import annotations

from typing import NamedTuple


class Listing(NamedTuple):
    region: str
    date: str
    # A repository on GitHub.
    source: str
    uses: str
    # Pairs of a type, without its "ml.", and a price.
    rows: str

    def prices(self) -> dict[str, float]:
        words = self.rows.split()
        return {f"ml.{name}": float(price) for name, price in zip(words[::2], words[1::2], strict=True)}


_EXTRACT = "johbro/ocp-ai-cost-modeler"
_BILL = "aws-samples/sagemaker-ssh-helper"
_BOTH = "training hosting"

# The first listing that has a price gives it.
LISTINGS = (
    Listing("us-east-1", "2026-04-21", _EXTRACT, _BOTH, """
        g5.xlarge 1.408  g5.2xlarge 1.515  g5.4xlarge 2.03  g5.8xlarge 3.06  g5.12xlarge 7.09  g5.16xlarge 5.12
        g5.24xlarge 10.18  g5.48xlarge 20.36
        g6.2xlarge 1.222  g6.4xlarge 1.654  g6.8xlarge 2.518  g6.12xlarge 5.752  g6.16xlarge 4.246
        g6.24xlarge 8.344  g6.48xlarge 16.688
        p4d.24xlarge 25.2512883  p4de.24xlarge 31.5641075  p5.48xlarge 63.296
        m5.large 0.115  m5.xlarge 0.23  m5.2xlarge 0.461  m5.4xlarge 0.922  m5.12xlarge 2.765  m5.24xlarge 5.531
        c5.xlarge 0.204  c5.2xlarge 0.408  c5.4xlarge 0.816  c5.9xlarge 1.836  c5.18xlarge 3.672
    """),
    Listing("us-east-1", "2026-04-21", _EXTRACT, "training", """
        g6.xlarge 1.127  g6e.xlarge 2.61  g6e.2xlarge 2.8  g6e.4xlarge 3.76  g6e.8xlarge 5.66  g6e.12xlarge 13.12
        g6e.16xlarge 9.47  g6e.24xlarge 18.83  g6e.48xlarge 37.66
    """),
    Listing("us-east-1", "2026-04-21", _EXTRACT, "hosting", """
        g6.xlarge 1.1267  g6e.xlarge 2.6054  g6e.2xlarge 2.8026  g6e.4xlarge 3.7553  g6e.8xlarge 5.6607
        g6e.12xlarge 13.1158  g6e.16xlarge 9.4715  g6e.24xlarge 18.832  g6e.48xlarge 37.664
    """),
    Listing("us-east-1", "2025-01-26", "aws-samples/foundation-model-benchmarking-tool", "hosting", """
        g4dn.xlarge 0.7364  g4dn.2xlarge 0.94  g4dn.4xlarge 1.505  g4dn.8xlarge 2.72  g4dn.12xlarge 4.89
        g4dn.16xlarge 5.44  p3.2xlarge 3.825
    """),
    Listing("us-east-1", "2021-11-29", "goerlitz/nlp-classification", "training", """
        g4dn.xlarge 0.7364  g4dn.2xlarge 0.94  g4dn.4xlarge 1.505  g4dn.8xlarge 2.72  g4dn.12xlarge 4.89
        g4dn.16xlarge 5.44  p3.2xlarge 3.825  p3.8xlarge 14.688  p3.16xlarge 28.152  p3dn.24xlarge 35.894
    """),
    Listing("eu-west-1", "2023-12", _BILL, "training", """
        g4dn.xlarge 0.822  g5.xlarge 1.57  p3.2xlarge 4.131  m5.xlarge 0.257
    """),
    Listing("eu-west-1", "2023-12", _BILL, "hosting", """
        g4dn.xlarge 0.821  g4dn.4xlarge 1.678  g4dn.12xlarge 5.453  g5.12xlarge 7.91  m5.xlarge 0.257
    """),
)  # fmt: skip
