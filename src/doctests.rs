//! Compiles and runs every Rust snippet in the manual.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/budget.md")]
struct Budget;

#[doc = include_str!("../docs/configuration.md")]
struct Configuration;

#[doc = include_str!("../docs/grpc.md")]
struct Grpc;

#[doc = include_str!("../docs/observability.md")]
struct Observability;

#[doc = include_str!("../docs/recipes.md")]
struct Recipes;

#[doc = include_str!("../docs/schedules.md")]
struct Schedules;

#[doc = include_str!("../docs/what-is-retried.md")]
struct WhatIsRetried;
