import "uplot/dist/uPlot.min.css";
import "./styles/base.css";
import "./styles/parts.css";
import "./styles/tables.css";
import "./styles/charts.css";
import "./styles/views.css";

import { QueryClientProvider } from "@tanstack/preact-query";
import { Compass } from "lucide-preact";
import { render } from "preact";
import { LocationProvider, Route, Router } from "preact-iso/router";
import { client, takeToken } from "./api";
import { Empty } from "./parts/messages";
import { Shell } from "./parts/Shell";
import { Compare } from "./views/Compare";
import { Runs } from "./views/Runs";
import { Run } from "./views/run/Run";
import { Search } from "./views/Search";
import { Searches } from "./views/Searches";

const Unknown = () => (
  <Empty icon={Compass} title="There is no such page">
    <a href="/">See all runs</a>
  </Empty>
);

takeToken();
render(
  <QueryClientProvider client={client}>
    <LocationProvider scope={/^\/(?!assets\/)/}>
      <Shell>
        <Router>
          <Route path="/" component={Runs} />
          <Route path="/runs/:name/:tab?" component={Run} />
          <Route path="/compare" component={Compare} />
          <Route path="/searches" component={Searches} />
          <Route path="/search" component={Search} />
          <Route default component={Unknown} />
        </Router>
      </Shell>
    </LocationProvider>
  </QueryClientProvider>,
  document.body,
);
