// A user of the client that openapi-typescript makes. tsc fails unless each marked line is an error.

import createClient from "openapi-fetch";
import type { components, paths } from "./api.js";

type Schemas = components["schemas"];
const api = createClient<paths>();
const envelope = { event_id: "e1", occurred_at: "2025-01-06T09:00:00Z" };
const received = { ...envelope, event_type: "com.acme.stock.received", sku: "a" } as const;
const send = (body: Schemas["DeclaredEvent"]) => api.POST("/api/events", { body });

await send({ ...received, quantity: 5 });
await api.POST("/api/events", { body: [{ ...envelope, event_type: "Undeclared", anything: 1 }] });
// @ts-expect-error: a count is a number
await send({ ...received, quantity: "five" });
// @ts-expect-error: the quantity is required
await send(received);

const stock = (await api.GET("/api/tables/stock", { params: { query: { "available.gte": 1 } } })).data!.items[0];
stock.available satisfies number;
// @ts-expect-error: it is no text
stock.available satisfies string;
// @ts-expect-error: there is no such column
stock.reserved;
// @ts-expect-error: a filter has its column's type
await api.GET("/api/tables/stock", { params: { query: { "available.gte": "one" } } });
await api.GET("/api/tables/{name}", { params: { path: { name: "stock" } } });

const order = (await api.GET("/api/tables/orders")).data!.items[0];
order.colour satisfies "red" | "green";
order.lines[0].price satisfies string;
order.total satisfies number;
// @ts-expect-error: it can be null
order.due satisfies string;

const { tables } = (await api.POST("/api/sync", { body: { tables: ["orders"], user_id: "ann" } })).data!;
tables.orders!.rows["id"].paid satisfies boolean;
// @ts-expect-error: a synced row has its table's type
tables.orders!.rows["id"].paid satisfies string;
