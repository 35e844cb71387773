use std::collections::HashMap;

/// Values by method (`shop.Orders/Get`), by service (`shop.Orders`) and for all (the empty name).
#[derive(Clone)]
pub(crate) struct ByMethod<T>(HashMap<String, T>);

impl<T> Default for ByMethod<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> ByMethod<T> {
    /// Of duplicate names, the first wins.
    pub(crate) fn insert(&mut self, name: String, value: T) {
        self.0.entry(name).or_insert(value);
    }

    /// The value with the most specific name for a request's path.
    #[inline]
    pub(crate) fn get(&self, path: &str) -> Option<&T> {
        if self.0.is_empty() {
            return None;
        }
        // A client with an origin puts its path in front.
        let mut slashes = path.rmatch_indices('/').map(|(at, _)| at);
        let specific = slashes.next().zip(slashes.next()).and_then(|(middle, start)| {
            self.0.get(&path[start + 1..]).or_else(|| self.0.get(&path[start + 1..middle]))
        });
        specific.or_else(|| self.0.get(""))
    }
}
