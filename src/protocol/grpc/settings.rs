//! The builder methods that only gRPC policies have.

use std::sync::Arc;

use tonic::Code;

use super::{exchange::Exchange, protocol::Grpc};
use crate::{
    decide::{classifier::Classifier, setting::or_panic, standard::RetryPolicy},
    destination::budget::StandardBudget,
    protocol::{outbound::outbound_settings, routes::grpc_name},
};

impl RetryPolicy<Grpc> {
    /// Retries any gRPC call that provably never arrived. Methods that you declare idempotent are
    /// also retried on UNAVAILABLE, a lost connection, or an attempt that times out.
    pub fn grpc() -> Self {
        Self::with_budget(Grpc::default(), StandardBudget::new())
    }

    outbound_settings!();

    /// Declares methods (`"shop.Orders/Get"`) or whole services (`"shop.Catalog"`) safe to run twice.
    ///
    /// # Panics
    /// If a name has neither form.
    #[track_caller]
    pub fn idempotent_methods(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        for name in names {
            self.protocol
                .rules
                .idempotent
                .insert(or_panic(grpc_name("idempotent_methods", name.as_ref())), ());
        }
        self
    }

    /// Declares every method safe to run twice.
    pub fn assume_idempotent(mut self) -> Self {
        self.protocol.rules.idempotent.insert(String::new(), ());
        self
    }

    /// Retries idempotent methods on exactly these codes.
    ///
    /// Default: UNAVAILABLE, and RESOURCE_EXHAUSTED if it carries a `google.rpc.RetryInfo`.
    pub fn codes(mut self, codes: impl IntoIterator<Item = Code>) -> Self {
        self.protocol.rules.codes = Some(codes.into_iter().collect());
        self
    }

    /// Asks `classifier` about each attempt before the standard rules, in place of any earlier one.
    ///
    /// ```
    /// use tonic::Code;
    /// use tower_again::{RetryPolicy, grpc::Exchange};
    ///
    /// let policy = RetryPolicy::grpc().assume_idempotent().classify(|call: &Exchange| {
    ///     call.method() == "shop.Orders/Get" && call.code() == Code::Aborted
    /// });
    /// ```
    pub fn classify(
        mut self,
        classifier: impl for<'a> Classifier<Exchange<'a>> + Send + Sync + 'static,
    ) -> Self {
        self.protocol.rules.classifier = Some(Arc::new(classifier));
        self
    }
}
