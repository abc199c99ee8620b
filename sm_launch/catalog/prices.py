"""What an instance costs: from the Pricing API where it may be asked, otherwise from a dated table.

None is derived from EC2's price or from another region's.
"""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Use = Literal["training", "hosting"]
DEFAULT_REGION = "us-east-1"
# Spot, warm pools, notebooks and the rest have products of their own, under other usage types.
_USAGE = {"training": "Train", "hosting": "Host"}
# The API is served from three regions, each of which knows all the others' prices.
_API_REGIONS = {"eu": "eu-central-1", "af": "eu-central-1", "ap": "ap-south-1"}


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


@dataclass(frozen=True)
class Price:
    """What one instance costs on demand."""

    usd_per_hour: float
    # A few words on where the figure is from, and how old it is.
    source: str


def find(instance: str, region: str | None, use: Use, online: bool) -> Price | None:
    """Never raises. ``None`` if the price is not known."""
    place = region or DEFAULT_REGION
    where = place if region else f"{place}, as no region is set"
    # China's prices are in yuan, from an API of its own.
    if online and not place.startswith("cn-"):
        # Whatever goes wrong, from the credentials to the answer's form, the table is still there.
        with contextlib.suppress(Exception):
            if usd := _ask(instance, place, use):
                today = time.strftime("%Y-%m-%d", time.gmtime())
                return Price(usd_per_hour=usd, source=f"AWS's Pricing API on {today}, for {where}")
    for listing in LISTINGS:
        if listing.region == place and use in listing.uses.split() and (usd := listing.prices().get(instance)):
            return Price(usd_per_hour=usd, source=f"price table of {listing.date}, from {listing.source}, for {where}")
    return None


def _ask(instance: str, region: str, use: Use) -> float | None:
    from sm_launch.aws import probes

    client = probes.client(probes.signed_in(), "pricing", _API_REGIONS.get(region.partition("-")[0], DEFAULT_REGION))
    fields = {"instanceName": instance, "regionCode": region}
    filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in fields.items()]
    pages = client.get_paginator("get_products").paginate(ServiceCode="AmazonSageMaker", Filters=filters)

    def highest() -> float | None:
        products = (json.loads(text) for page in pages for text in page["PriceList"])
        return max((usd for each in products for usd in _hourly(each, f"{_USAGE[use]}:{instance}")), default=None)

    # The checks of the account come after this, and may have to wait too.
    return probes.side_by_side([highest], share=0.6)[0].result(timeout=0)


def _hourly(product: dict[str, Any], usage: str) -> Iterator[float]:
    """The product's prices, if its usage type is that one after the region's code, as in USE1-Train:ml.g5.xlarge."""
    stated = product["product"]["attributes"].get("usagetype", "")
    if usage not in (stated, stated.partition("-")[2]):
        return
    for term in product["terms"].get("OnDemand", {}).values():
        for rate in term["priceDimensions"].values():
            usd = float(rate["pricePerUnit"].get("USD", 0))
            if rate.get("unit", "Hrs").lower() in ("hrs", "hour", "hours") and 0 < usd < math.inf:
                yield usd
