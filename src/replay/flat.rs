//! A request's head as flat bytes in a reused buffer. Cloning a `HeaderMap` allocates for every
//! value, and cloning a `Uri` may allocate too.
//!
//! Each header value is stored as a `u64` tag, its name and its bytes. The tag holds the value's length,
//! the sensitive flag and the name's length. A name of length 0 repeats the one before.

use std::{iter, ops::Range, ptr};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};

/// `http` limits a name to 65,535 bytes.
const NAME_BITS: u64 = 0xffff;
const SENSITIVE_BIT: u64 = 1 << 16;
const VALUE_SHIFT: u32 = 17;

#[derive(Clone, Default)]
pub(super) struct Flat {
    /// The URI's authority, and then its path and query.
    target: String,
    authority_end: usize,
    buffer: Vec<u8>,
    names: usize,
}

struct Field {
    name: Range<usize>,
    value: Range<usize>,
    sensitive: bool,
}

impl Flat {
    /// Replaces what the buffer held.
    pub(super) fn fill(&mut self, authority: &str, path: &str, headers: &HeaderMap) {
        let Self { target, authority_end, buffer, names } = self;
        target.clear();
        target.push_str(authority);
        target.push_str(path);
        *authority_end = authority.len();
        *names = headers.keys_len();
        buffer.clear();
        let mut previous = ptr::null();
        for (key, value) in headers {
            let name = if ptr::eq(key, previous) { "" } else { key.as_str() };
            previous = key;
            let sensitive = if value.is_sensitive() { SENSITIVE_BIT } else { 0 };
            let tag = (value.len() as u64) << VALUE_SHIFT | sensitive | name.len() as u64;
            buffer.extend_from_slice(&tag.to_ne_bytes());
            buffer.extend_from_slice(name.as_bytes());
            buffer.extend_from_slice(value.as_bytes());
        }
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.target.capacity() + self.buffer.capacity()
    }

    pub(super) fn authority(&self) -> &str {
        &self.target[..self.authority_end]
    }

    pub(super) fn path_and_query(&self) -> &str {
        &self.target[self.authority_end..]
    }

    pub(super) fn shrink(&mut self) {
        self.target.shrink_to_fit();
        self.buffer.shrink_to_fit();
    }

    /// The first value under `name`.
    pub(super) fn get(&self, name: &str) -> Option<&[u8]> {
        let is_named =
            |field: &Field| self.buffer[field.name.clone()].eq_ignore_ascii_case(name.as_bytes());
        self.fields()
            .filter(|field| !field.name.is_empty())
            .find(is_named)
            .map(|field| &self.buffer[field.value])
    }

    pub(super) fn to_map(&self) -> HeaderMap {
        // All values share this one copy.
        let bytes = Bytes::copy_from_slice(&self.buffer);
        let mut map = HeaderMap::with_capacity(self.names);
        map.extend(self.fields().map(|field| {
            let name = (!field.name.is_empty())
                .then(|| HeaderName::from_lowercase(&bytes[field.name]).expect("was a name"));
            let mut value =
                HeaderValue::from_maybe_shared(bytes.slice(field.value)).expect("was a value");
            value.set_sensitive(field.sensitive);
            (name, value)
        }));
        map
    }

    fn fields(&self) -> impl Iterator<Item = Field> {
        let mut at = 0;
        iter::from_fn(move || {
            let tag = u64::from_ne_bytes(*self.buffer[at..].first_chunk()?);
            let name = at + size_of::<u64>();
            let value = name + (tag & NAME_BITS) as usize;
            at = value + (tag >> VALUE_SHIFT) as usize;
            Some(Field { name: name..value, value: value..at, sensitive: tag & SENSITIVE_BIT != 0 })
        })
    }
}
