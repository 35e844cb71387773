//! Sets of HTTP statuses, for policies and their routes.

use http::StatusCode;

use crate::decide::setting::{InvalidSetting, or_panic};

/// A `StatusCode` or a `u16`, so that `[StatusCode::BAD_GATEWAY]`, `[502]` and `500..=599` all
/// name statuses. A number outside 100 to 999 panics.
pub trait IntoStatus {
    #[doc(hidden)]
    fn number(self) -> u16;
}

impl IntoStatus for StatusCode {
    fn number(self) -> u16 {
        self.as_u16()
    }
}

impl IntoStatus for u16 {
    fn number(self) -> u16 {
        self
    }
}

/// One bit for each status up to 999.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StatusSet([u64; 16]);

impl StatusSet {
    #[track_caller]
    pub(crate) fn new(setting: &str, statuses: impl IntoIterator<Item: IntoStatus>) -> Self {
        or_panic(Self::checked(setting, statuses))
    }

    pub(crate) fn checked(
        setting: &str,
        statuses: impl IntoIterator<Item: IntoStatus>,
    ) -> Result<Self, InvalidSetting> {
        let mut set = Self::default();
        for number in statuses.into_iter().map(IntoStatus::number) {
            if StatusCode::from_u16(number).is_err() {
                return Err(InvalidSetting::new(
                    setting,
                    format!("must be from 100 to 999, not {number}"),
                ));
            }
            set.0[usize::from(number / 64)] |= 1 << (number % 64);
        }
        Ok(set)
    }

    #[inline]
    pub(crate) fn contains(&self, status: StatusCode) -> bool {
        self.0[usize::from(status.as_u16() / 64)] >> (status.as_u16() % 64) & 1 == 1
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(mine, theirs)| *mine |= theirs);
    }

    pub(crate) fn remove(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(mine, theirs)| *mine &= !theirs);
    }
}
