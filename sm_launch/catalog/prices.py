"""What an instance costs: from the Pricing API where it may be asked, otherwise from a dated table."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from sm_launch.catalog.price_table import LISTINGS

Use = Literal["training", "hosting"]
DEFAULT_REGION = "us-east-1"
# Spot, warm pools, notebooks and the rest have products of their own, under other usage types.
_USAGE = {"training": "Train", "hosting": "Host"}
# The API is served from three regions, each of which knows all the others' prices.
_API_REGIONS = {"eu": "eu-central-1", "af": "eu-central-1", "ap": "ap-south-1"}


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
