"""A join against a bare connect and echo, and a loan against an eventfd wake-up of a third process."""

from statistics import median

from support.harness import Bed

from common import TWO_CPUS, column, latencies, paired, show


def compare(name, rows, most):
    ratio = paired(rows, 0, 1)
    times = f"{median(column(rows, 0)):.1f} us against {median(column(rows, 1)):.1f} us"
    show(
        name, f"{times}, {ratio:.2f} times (control {paired(rows, 2, 1):.2f})", f"{most} times", ratio <= most
    )


with Bed() as bed:
    bed.start_daemon(config=TWO_CPUS)
    compare("join to first grant", latencies(bed, "joins", 600), 5)
    rows = latencies(bed, "loans", 400)
    compare("owner idle to borrower's loan", rows[0::2], 2)
    compare("owner busy to borrower's recall", rows[1::2], 2)
    whole = latencies(bed, "pool", 300)
    for index, change in enumerate(("last loop to loan", "first loop to recall")):
        total, signal = median(column(whole, index)), median(column(rows[index::2], 0))
        print(f"a pool's {change}: {total:.0f} us, {total - signal:.0f} us more than the signal alone")
