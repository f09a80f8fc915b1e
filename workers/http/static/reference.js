// The API's reference. It takes the token that the console has in this tab, if any.

const reference = SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#reference",
  validatorUrl: null,
  onComplete: () => sessionStorage.token && reference.preauthorizeApiKey("HTTPBearer", sessionStorage.token),
});
