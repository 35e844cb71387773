/// Lets `tower::hedge` hedge every request.
#[derive(Clone)]
pub struct Always;

impl<Req: Clone> tower::hedge::Policy<Req> for Always {
    fn clone_request(&self, request: &Req) -> Option<Req> {
        Some(request.clone())
    }

    fn can_retry(&self, _: &Req) -> bool {
        true
    }
}
