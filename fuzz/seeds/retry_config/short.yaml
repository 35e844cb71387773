backoff: {kind: polynomial, base: 1.5s, degree: 9}
jitter: decorrelated
budget: {kind: standard, max_parked: 3}
max_body_bytes: 10
