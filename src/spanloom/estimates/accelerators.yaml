# For each chip: its dense peak in TFLOP/s at the precision that Spanloom trains in there, its memory in GiB, and its
# price on demand in US dollars an hour. `per_chip` is how many of the units that a TPU's name counts make one chip.
# Prices move and differ by provider, so set hardware.price_per_hour to your own.
T4: {kind: cuda, tflops: 8.1, precision: fp32, memory: 16, price: 0.59, date: 2026-05-07,
     source: &modal "NVIDIA's peak, as Composer's speed monitor lists it; Modal's price, as techbytes.app reports it"}
A100-80GB: {kind: cuda, tflops: 312, fp32_tflops: 19.5, memory: 80, price: 2.50, date: 2026-05-07, source: *modal}
H100: {kind: cuda, tflops: 989, fp32_tflops: 67, memory: 80, price: 3.95, date: 2026-05-07, source: *modal}
A10: {kind: cuda, tflops: 125, fp32_tflops: 31.2, memory: 24, price: 0.86, date: 2026-05-07,
      source: &lambda "NVIDIA's peak, as Composer's speed monitor lists it; Lambda's price, as techbytes.app reports it"}
A100: {kind: cuda, tflops: 312, fp32_tflops: 19.5, memory: 40, price: 1.48, date: 2026-05-07, source: *lambda}
v2: {kind: tpu, tflops: 45, memory: 16, per_chip: 2, price: 1.25, date: 2022-12,
     source: "Google's peak; $5 for a v2-8, as Petrides and Jin paid in their study of T5's sizes"}
v3: {kind: tpu, tflops: 123, memory: 32, per_chip: 2, price: 2.00, date: read 2026-12-25,
     source: &google "Google's peak and list price, as others quote them; not checked against its own price list"}
v4: {kind: tpu, tflops: 275, memory: 32, per_chip: 2, price: 3.22, date: read 2026-12-25, source: *google}
v5e: {kind: tpu, tflops: 197, memory: 16, price: 1.20, date: read 2026-12-25, source: *google}
v5p: {kind: tpu, tflops: 459, memory: 95, per_chip: 2, price: 4.20, date: read 2026-12-25, source: *google}
v6e: {kind: tpu, tflops: 918, memory: 32, price: 2.70, date: read 2026-12-25, source: *google}
