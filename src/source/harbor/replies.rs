//! Parses Harbor's replies, with a size limit on every field. Pure.

use chrono::{DateTime, Utc};
use serde::Deserialize;

use crate::{
    net::{
        BadReply, Reply,
        json::{self, Bounded},
    },
    source::exchange,
    util::token::Token,
};

/// Harbor allows a robot's name 255 characters, and puts a short prefix before them.
const MAX_NAME: usize = 320;
/// Harbor generates secrets of 32 characters, and accepts none of more than 128.
const MAX_SECRET: usize = 1024;
const NEVER: i64 = -1;

#[derive(Debug, PartialEq)]
pub struct Robot {
    pub id: u64,
    /// The full user name, with Harbor's prefix.
    pub name: String,
    /// By our clock. None means never.
    pub expires_at: Option<DateTime<Utc>>,
}

#[derive(Deserialize)]
struct RobotFields {
    id: Bounded<u64, 18>,
    name: Bounded<String, MAX_NAME>,
    expires_at: Bounded<Option<i64>, 20>,
    secret: Bounded<Option<String>, MAX_SECRET>,
}

pub fn project_id(reply: &Reply) -> Result<u64, BadReply> {
    #[derive(Deserialize)]
    struct Fields {
        project_id: Bounded<u64, 18>,
    }
    json::object::<Fields>(&reply.body)?.project_id.get("project id")
}

pub fn new_robot(reply: &Reply) -> Result<(Robot, Token), BadReply> {
    let (robot, secret) = robot(&reply.body, reply)?;
    if robot.name.is_empty() || robot.name.contains(|c: char| c == ':' || !c.is_ascii_graphic()) {
        return Err(BadReply::Implausible("robot name"));
    }
    Ok((robot, exchange::password(secret.unwrap_or_default())?))
}

pub fn robots(reply: &Reply) -> Result<Vec<Robot>, BadReply> {
    // Harbor, like any Go program, may encode an empty list as `null`.
    if reply.body.trim_ascii() == b"null" {
        return Ok(Vec::new());
    }
    json::rows(&reply.body)?.into_iter().map(|row| Ok(robot(row, reply)?.0)).collect()
}

fn robot(json: &[u8], reply: &Reply) -> Result<(Robot, Option<String>), BadReply> {
    let RobotFields { id, name, expires_at, secret } = json::object(json)?;
    let expires_at = expires_at.get("expiry")?.filter(|seconds| *seconds != NEVER);
    let expires_at = expires_at.map(|seconds| exchange::expires_at(seconds as f64, reply)).transpose()?;
    let name = name.get("robot name")?;
    if name.contains(char::is_control) || !name.is_ascii() {
        return Err(BadReply::Implausible("robot name"));
    }
    Ok((Robot { id: id.get("robot id")?, name, expires_at }, secret.ok().flatten()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_new_robot_is_taken_only_if_every_part_is_plausible() {
        let with = |field: &str, value: Value| {
            let mut robot = json!({"id": 7, "name": "robot$shop+a", "secret": "Secret1", "expires_at": 900});
            robot[field] = value;
            let read = new_robot(&Reply::sample(201, &robot.to_string()));
            read.map(|(robot, _)| robot.expires_at.map(|at| at.timestamp()))
        };
        assert_eq!(with("id", json!(1u64 << 40)), Ok(Some(900)));
        assert_eq!(with("expires_at", json!(-1)), Ok(None));
        for (field, value, part) in [
            ("id", json!(u64::MAX), "robot id"),
            ("name", json!("a".repeat(400)), "robot name"),
            ("name", json!(""), "robot name"),
            ("name", json!("robot:shop+a"), "robot name"),
            ("name", json!("\u{1b}[2J"), "robot name"),
            ("secret", json!(null), "token"),
            ("secret", json!("a".repeat(2000)), "token"),
            ("expires_at", json!(i64::MAX), "expiry"),
        ] {
            assert_eq!(with(field, value), Err(BadReply::Implausible(part)), "{field}");
        }
    }

    #[test]
    fn an_empty_list_has_two_spellings_and_a_page_is_none() {
        let read = |body| robots(&Reply::sample(200, body));
        assert_eq!([read("null\n"), read("[]")], [Ok(Vec::new()), Ok(Vec::new())]);
        assert_eq!([read("<html>"), read("")], [Err(BadReply::Foreign), Err(BadReply::Foreign)]);
    }
}
