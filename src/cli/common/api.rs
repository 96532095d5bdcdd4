//! The one way in which commands read and write objects.
//!
//! kube's typed `Api` fails a whole list on one object that it cannot parse, and a tenant can make such an object.
//! So every reply arrives as [`Raw`], as it does in the operator.

use std::marker::PhantomData;

use futures::{TryStreamExt, stream::BoxStream};
use kube::{
    api::{Patch, PatchParams, PostParams},
    core::Request,
    runtime::watcher::Config,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Connection, count, output};
use crate::cluster::{self, ApiError, Raw};

/// Not the operator's name, by which it tells its own writes from other people's.
const FIELD_MANAGER: &str = "regcred-cli";
const UNEXPECTED_REPLY: &str = "the cluster's answer is not what this version of regcred expects; is --context right, and is \
                                regcred as new as the operator?";

/// A kind that is parsed as its own type.
pub trait Object: kube::Resource<DynamicType = ()> + DeserializeOwned + 'static {}

impl<K: kube::Resource<DynamicType = ()> + DeserializeOwned + 'static> Object for K {}

/// [`cluster::list`] for one kind.
type ListFn = fn(&kube::Client, Option<&str>, Config) -> BoxStream<'static, Result<Raw, ApiError>>;

/// The objects of one kind, in one namespace or in all, parsed as `T`.
pub struct ObjectApi<T> {
    client: kube::Client,
    namespace: Option<String>,
    requests: Request,
    list: ListFn,
    is_built_in: bool,
    pub kind: String,
    parsed: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> ObjectApi<T> {
    pub fn of<K: Object>(connection: &Connection, namespace: Option<&str>) -> Self {
        Self {
            client: connection.client.clone(),
            namespace: namespace.map(str::to_owned),
            requests: Request::new(K::url_path(&(), namespace)),
            list: |client, namespace, config| Box::pin(cluster::list::<K>(client, namespace, config)),
            is_built_in: K::group(&()).is_empty(),
            kind: K::kind(&()).into_owned(),
            parsed: PhantomData,
        }
    }

    /// Holds one page at a time. Returns how many objects could not be parsed.
    pub async fn for_each(&self, config: Config, mut each: impl FnMut(T)) -> Result<usize, ApiError> {
        let (mut objects, mut unreadable) = ((self.list)(&self.client, self.namespace.as_deref(), config), 0);
        while let Some(raw) = objects.try_next().await? {
            raw.deserialize_as().map_or_else(|_| unreadable += 1, &mut each);
        }
        Ok(unreadable)
    }

    /// Objects that cannot be parsed are left out, with a warning.
    pub async fn list(&self, config: Config) -> Result<Vec<T>, ApiError> {
        let mut objects = Vec::new();
        let unreadable = self.for_each(config, |object| objects.push(object)).await?;
        if unreadable > 0 {
            output::warn(format!("left out {} that regcred cannot read", count(unreadable, &self.kind)));
        }
        Ok(objects)
    }

    /// `None` if there is no such object.
    pub async fn get(&self, name: &str) -> Result<Option<T>, ApiError> {
        match self.send(self.requests.get(name, &Default::default())).await {
            Err(error) if error.is_not_found() => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn create(&self, object: &impl Serialize, dry_run: bool) -> Result<T, ApiError> {
        let params = PostParams { dry_run, field_manager: Some(FIELD_MANAGER.into()) };
        self.send(self.requests.create(&params, json!(object).to_string().into())).await
    }

    /// A patch that has a `resourceVersion` fails with a conflict if the object has changed since.
    pub async fn merge(&self, name: &str, patch: Value) -> Result<T, ApiError> {
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
        // As in kubectl, the patch is strategic for the kinds that allow it.
        let patch = if self.is_built_in { Patch::Strategic(patch) } else { Patch::Merge(patch) };
        self.send(self.requests.patch(name, &params, &patch)).await
    }

    /// Fails with a conflict if the object has changed since it was read.
    pub async fn replace(&self, name: &str, object: &impl Serialize, dry_run: bool) -> Result<T, ApiError> {
        let params = PostParams { dry_run, field_manager: Some(FIELD_MANAGER.into()) };
        self.send(self.requests.replace(name, &params, json!(object).to_string().into())).await
    }

    /// With a `resource_version`, it fails with a conflict if the object has changed since.
    pub async fn delete(&self, name: &str, resource_version: Option<String>) -> Result<(), ApiError> {
        let params = cluster::if_unchanged(resource_version);
        let request = self.requests.delete(name, &params).map_err(kube::Error::BuildRequest)?;
        Ok(self.client.request_text(request).await.map(drop)?)
    }

    async fn send(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<T, ApiError> {
        let reply: Raw = self.client.request(request.map_err(kube::Error::BuildRequest)?).await?;
        reply.deserialize_as().map_err(|_| ApiError::unanswered(UNEXPECTED_REPLY))
    }
}

pub fn everything() -> Config {
    Config::default()
}

pub fn with_fields(selector: &str) -> Config {
    Config::default().fields(selector)
}

pub fn labelled(label: &str) -> Config {
    Config::default().labels(&format!("{label}=true"))
}
