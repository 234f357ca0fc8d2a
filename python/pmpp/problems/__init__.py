"""Each op's call as sizes, strides and alignments: what both back ends plan from."""
